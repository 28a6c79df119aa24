"""Device operations on traced values. Only these know whether they run in Pallas's interpreter."""
