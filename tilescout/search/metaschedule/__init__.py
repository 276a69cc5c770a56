"""The parts of a search, behind MetaSchedule's interfaces. Importing any of these modules loads TVM."""
