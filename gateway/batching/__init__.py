"""Wire formats: recognise a request, merge several, split the reply. No I/O."""
