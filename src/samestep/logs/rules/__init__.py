"""One cause a file. Each defines a `LogRule` called RULE, and is found by being here."""
