"""Decodes a request's JSON body, either strictly or as a lenient key's policy allows."""
