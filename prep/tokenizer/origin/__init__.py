"""Where tokenizers come from: the Hub, folders and tiktoken, and the files that they consist of."""
