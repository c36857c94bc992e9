"""The compiled library: loading it, describing a call to it, and what it reports."""
