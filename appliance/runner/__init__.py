"""Runs the scheduler's steps on a device: the batch, graphs, images, sampling and transfers."""
