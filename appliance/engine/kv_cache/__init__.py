"""The paged KV cache: prefix caching and offload, for every kind of layer state.

tier      The device's memory or the host's RAM. Each is one pool of pages, shared by all kinds.
block     The KV of 16 tokens in all layers of one kind, or one recurrent state. It takes one page
          or several.
entry     A block's index in a sequence's block table. Entry i covers positions 16i to 16i + 15.
boundary  A count of whole blocks. Boundary b lies just before position 16b.

`manager` is the interface to the scheduler. `groups` has the rules for each kind of layer state,
`offload` moves blocks between the two `block_pool`s, and `eviction` chooses which.
"""
