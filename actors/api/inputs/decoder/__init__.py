"""Turns PDFs and videos into images, in processes that a file may crash or hang."""
