"""Working out what the user passed. `detector` decides; each library that we recognise has a small file of its own."""
