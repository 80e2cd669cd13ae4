"""The parts of a model that is split over ranks."""
