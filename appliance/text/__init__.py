"""Between text and token ids: tokenizer, template, stops, tool and reasoning formats."""
