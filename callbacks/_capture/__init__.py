"""The parts of `CaptureStep`."""
