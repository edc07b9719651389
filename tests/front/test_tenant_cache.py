"""The cache that tenants share: who can read an entry, and who loses one."""

from appliance.front.tenant_cache import ENTRY_BYTES, CacheScope, TenantCache

DIGESTS = [bytes([number]) for number in range(50)]


def test_a_full_cache_drops_the_least_recent_entries_of_the_tenant_that_holds_the_most():
    cache, quiet, flood = (
        TenantCache(10 * (100 + ENTRY_BYTES), len),
        CacheScope("quiet"),
        CacheScope("flood"),
    )
    cache.put(quiet, DIGESTS[0], "q" * 100)
    for digest in DIGESTS:
        cache.put(flood, digest, "f" * 100)
        assert cache.get(flood, DIGESTS[0]) == "f" * 100
    assert cache.get(quiet, DIGESTS[0]) == "q" * 100
    assert [digest for digest in DIGESTS if cache.get(flood, digest)] == [DIGESTS[0], *DIGESTS[-8:]]


def test_tenants_keep_entries_in_proportion_to_their_shares():
    cache = TenantCache(12 * (100 + ENTRY_BYTES), len)
    scopes = [CacheScope("small", share=1), CacheScope("large", share=3)]
    for digest in DIGESTS:
        for scope in scopes:
            cache.put(scope, digest, "x" * 100)
    assert [sum(bool(cache.get(scope, it)) for it in DIGESTS) for scope in scopes] == [3, 9]


def test_a_salt_cannot_be_mistaken_for_the_start_of_the_content():
    assert CacheScope("a", "xy").digest(b"z") != CacheScope("a", "x").digest(b"yz")
