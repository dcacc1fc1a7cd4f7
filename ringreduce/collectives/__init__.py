"""Each collective once, for every framework: its checks, its result and how it uses a transport."""
