# Read in chunks. Point data at a large CSV or a folder of Parquet files.
data: example:digits
target: digit
read:
  stream: true   # happens by itself above 256 MB; encoded rows go to a file in TMPDIR
