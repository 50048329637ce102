"""Training an expander and its drafter on the output of `imgx expand`."""
