"""A tenant's rate limits are token buckets that hold a minute's worth and refill evenly."""

import math
from bisect import bisect_right, insort
from collections.abc import Sequence
from time import monotonic

from appliance.config import Policy
from appliance.front.errors import ApiError
from appliance.front.tenancy.usage_estimate import UsageEstimate
from appliance.wire import Request

MINUTE = 60
MAX_RETRY_SLOTS = 4096


class TokenBucket:
    """A request is admitted while anything is left, so one request can put the bucket in debt."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.per_minute: int | None = None
        self._used = 0.0
        self._used_at = monotonic()

    def set_limit(self, per_minute: int | None) -> None:
        """Keeps the amount that has been used, but forgives any debt beyond a changed limit."""
        if per_minute != self.per_minute:
            self._used = min(self._refill(), per_minute or 0)
            self.per_minute = per_minute

    def spend(self, amount: float) -> None:
        """A negative amount is a refund."""
        if self.per_minute is not None:
            self._used = max(0, self._refill() + amount)

    def seconds_to_refill(self, amount: float) -> float:
        return amount * MINUTE / self.per_minute if self.per_minute else 0

    def seconds_to_wait(self, amount: int = 1) -> float:
        """Returns the time until that amount is available, which is 0 if it already is."""
        return self.seconds_to_refill(max(0, self._refill() + amount - (self.per_minute or 0)))

    def headers(self) -> dict[str, str]:
        if (limit := self.per_minute) is None:
            return {}
        used = self._refill()
        minutes, seconds = divmod(math.ceil(self.seconds_to_refill(used)), MINUTE)
        reset = f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
        return {
            f"x-ratelimit-limit-{self.unit}": str(limit),
            f"x-ratelimit-remaining-{self.unit}": str(max(0, limit - math.ceil(used))),
            f"x-ratelimit-reset-{self.unit}": reset,
        }

    def _refill(self) -> float:
        now = monotonic()
        self._used = max(0, self._used - (now - self._used_at) * (self.per_minute or 0) / MINUTE)
        self._used_at = now
        return self._used


class _RetrySlots:
    """The times at which refused requests were told to come back. Each admits one request."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def add(self, time: float) -> None:
        self._drop_missed()
        if len(self._times) < MAX_RETRY_SLOTS:
            insort(self._times, time)

    def count_open(self, within_seconds: float = 0) -> int:
        self._drop_missed()
        return bisect_right(self._times, monotonic() + within_seconds)

    def take(self) -> bool:
        """Uses up a slot, and returns whether one was open."""
        if is_open := self.count_open() > 0:
            del self._times[0]
        return is_open

    def _drop_missed(self) -> None:
        """Drops the slots that have been open for a minute."""
        del self._times[: bisect_right(self._times, monotonic() - MINUTE)]


class RateLimiter:
    """Holds a tenant's two buckets, which limit nothing until a policy is applied.

    Each refused request is given a retry slot: a time at which both buckets will have room for it
    and for those that were refused before it. Open requests may generate more than was expected in
    the meantime, so a request that comes in a slot is admitted even if the tokens are in debt.
    """

    def __init__(self) -> None:
        self.requests = TokenBucket("requests")
        self.tokens = TokenBucket("tokens")
        self._estimate = UsageEstimate()
        # What is admitted in slots is taken from this bucket too. Slots are spaced for typical
        # requests, and this keeps a tenant from filling them with much larger ones.
        self._slot_tokens = TokenBucket("tokens")
        self._clear_slots()

    def apply(self, policy: Policy) -> None:
        limits = (policy.requests_per_minute, policy.tokens_per_minute)
        if limits != (self.requests.per_minute, self.tokens.per_minute):
            self._clear_slots()
        self.requests.set_limit(policy.requests_per_minute)
        self.tokens.set_limit(policy.tokens_per_minute)
        self._slot_tokens.set_limit(policy.tokens_per_minute)

    def check_requests(self) -> None:
        """Raises a 429 ApiError if the tenant may not send a request now."""
        slots = self._request_slots
        # Retry-After is rounded up, so the room for a slot is there up to a second before it opens.
        held = 0 if slots.count_open() else slots.count_open(within_seconds=1)
        if self.requests.seconds_to_wait(1 + held):
            raise self._refuse(self.requests)

    def count_request(self) -> None:
        self._request_slots.take()
        self.requests.spend(1)

    def check_tokens(self) -> None:
        """Raises a 429 ApiError if the tenant may not begin a generation now."""
        has_slot = self._token_slots.count_open() and not self._slot_tokens.seconds_to_wait()
        if self.tokens.seconds_to_wait() and not has_slot:
            raise self._refuse(self.tokens)

    def charge(self, requests: Sequence[Request]) -> "TokenCharge | None":
        """Takes the tokens that an admitted request is expected to use. None means no limit."""
        if (limit := self.tokens.per_minute) is None:
            return None
        charge = TokenCharge(self.tokens, self._estimate, requests, limit)
        if self._token_slots.take():
            self._slot_tokens.spend(charge.paid_tokens)
        return charge

    def headers(self) -> list[tuple[bytes, bytes]]:
        """Returns OpenAI's headers, in which `reset` is the time until a bucket is full again."""
        headers = self.requests.headers() | self.tokens.headers()
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def _clear_slots(self) -> None:
        self._request_slots, self._token_slots = _RetrySlots(), _RetrySlots()
        self._last_slot_at = -math.inf  # this is not rounded up to a whole second

    def _refuse(self, bucket: TokenBucket) -> ApiError:
        seconds = self._book_slot()
        limit = f"{bucket.per_minute} {bucket.unit} a minute"
        message = f"This key has reached its limit of {limit}. Retry in {seconds} s."
        headers = {"Retry-After": str(seconds)}
        return ApiError(429, message, code="rate_limit_exceeded", headers=headers)

    def _book_slot(self) -> int:
        """Returns the seconds until the next free slot.

        Slots are booked up to a minute ahead, which is the longest that OpenAI's SDK waits, or for
        a minute beyond a longer debt. Otherwise one client that does not wait would book hours.
        """
        now = monotonic()
        buckets = (self.requests, self.tokens, self._slot_tokens)
        earliest = max(bucket.seconds_to_wait() for bucket in buckets)
        horizon = MINUTE if earliest <= MINUTE else math.ceil(earliest) + MINUTE
        spacing = max(
            self.requests.seconds_to_refill(1),
            self.tokens.seconds_to_refill(self._estimate.tokens_per_request),
        )
        exact = max(earliest, self._last_slot_at + spacing - now)
        if exact > horizon:
            return horizon
        self._last_slot_at, seconds = now + exact, max(1, math.ceil(exact))
        self._request_slots.add(now + seconds)
        self._token_slots.add(now + seconds)
        return seconds


class TokenCharge:
    """The tokens that one request costs its tenant, whether or not the client reads the reply.

    It pays the estimate in advance, and the difference as the real figures become known.
    """

    def __init__(
        self, bucket: TokenBucket, estimate: UsageEstimate, requests: Sequence[Request], limit: int
    ) -> None:
        self._bucket = bucket
        self._estimate = estimate
        self._sequences = sum(request.choices for request in requests)
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._unread_tokens = self._prompt_tokens  # their cache hit is not known yet
        self._cached_tokens = 0
        self._output_tokens = 0
        self._expected_cached_ratio = estimate.cached_ratio
        self._expected_output = sum(estimate.output_tokens(request, limit) for request in requests)
        self.paid_tokens = 0
        self._pay_expected()
        estimate.tokens_per_request = estimate.tokens_per_request or self.paid_tokens

    def add_prompt(self, tokens: int, cached_tokens: int) -> None:
        """Records that the engine has read one of the prompts."""
        self._unread_tokens -= tokens
        self._cached_tokens += cached_tokens
        self._pay_expected()

    def add_output(self, tokens: int) -> None:
        self._output_tokens += tokens
        if self._output_tokens > self._expected_output:
            self._pay_expected()

    def settle(self) -> None:
        """Charges what was really used. A prompt that was never read counts as uncached."""
        self._pay(self._prompt_tokens - self._cached_tokens + self._output_tokens)
        if not self._unread_tokens:
            self._estimate.observe(
                self._prompt_tokens, self._cached_tokens, self._output_tokens, self._sequences
            )

    def cancel(self) -> None:
        """Refunds a request that the server has lost."""
        self._pay(0)

    def _pay_expected(self) -> None:
        cached = self._cached_tokens + int(self._unread_tokens * self._expected_cached_ratio)
        self._pay(self._prompt_tokens - cached + max(self._output_tokens, self._expected_output))

    def _pay(self, total_tokens: int) -> None:
        self._bucket.spend(total_tokens - self.paid_tokens)
        self.paid_tokens = total_tokens
