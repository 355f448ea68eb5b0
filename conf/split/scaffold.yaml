method: scaffold
