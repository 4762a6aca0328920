word: configured
