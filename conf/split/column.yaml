method: column
