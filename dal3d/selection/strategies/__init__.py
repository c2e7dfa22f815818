"""Built-in query strategies. Each fills a `Basket` and has an entry in `registry.SELECTORS`."""
