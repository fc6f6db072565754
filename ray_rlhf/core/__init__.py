"""What every other package uses: records, errors, hardware, files and the network."""
