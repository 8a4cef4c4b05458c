"""Words a finding for the framework and the libraries that the script uses. Rules know none of their terms."""
