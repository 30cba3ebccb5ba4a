"""What matchers share: recognisers that hide the ways in which one thing can be spelled."""
