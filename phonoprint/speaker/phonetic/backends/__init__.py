"""Methods that turn term counts into a speaker template."""
