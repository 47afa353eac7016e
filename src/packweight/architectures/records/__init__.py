"""One file for each family of architectures. `table.py` lists the RECORDS of each."""
