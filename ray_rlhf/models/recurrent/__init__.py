"""The recurrent layers of a hybrid model: finding them, and running them on packed rows."""
