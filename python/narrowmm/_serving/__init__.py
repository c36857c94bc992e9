"""Running a serving engine's experts: all that does not depend on the engine."""
