"""The engine process: it carries out the scheduler's steps on a device."""
