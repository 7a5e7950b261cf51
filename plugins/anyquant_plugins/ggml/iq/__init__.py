"""The IQ1, IQ2 and IQ3 types, which store each run of values as a word from a table."""
