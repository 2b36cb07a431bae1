"""The command line. A command parses flags and calls one function; torch is imported only when one runs."""
