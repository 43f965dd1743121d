"""The public functions: they check the arguments, describe a job and hand it to a device."""
