method: file
