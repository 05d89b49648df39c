"""What the verbs return: plain data that can be read, queried and saved."""
