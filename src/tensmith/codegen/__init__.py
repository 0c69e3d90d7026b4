"""Loop IR to machine code. Nothing here knows an operator."""
