"""What each PTX instruction does. Each module has the `FORMS` or `ROWS` of one family."""
