"""Loading samples, in the reader's process or in torch's workers: fetching, seeding, and watching for stalls."""
