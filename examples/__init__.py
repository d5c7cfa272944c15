"""Example agents. `runlane worker runlane.examples.app` serves them all."""
