"""Each API's rendering of the event stream. A whole reply is a fold of the same events."""
