"""The side of a farm that holds the user's objects: it alone pickles and unpickles."""
