"""`python -m strida`, for when the folder of scripts is not on PATH."""

from strida.cli.main import program

program()
