"""The tuning records that ship with tilescout."""
