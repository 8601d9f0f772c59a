"""What the words in a column's name, or in a label, suggest."""

import re


class Words:
    """Each is a pattern for one whole word."""

    def __init__(self, listed: str) -> None:
        self._pattern = re.compile("|".join(listed.split()))

    def has(self, word: str) -> bool:
        return bool(self._pattern.fullmatch(word))

    def within(self, name: str) -> bool:
        return any(map(self.has, words(name)))

    def are_all(self, name: str) -> bool:
        """But for words like `id`, which say nothing of what is named."""
        own = [word for word in words(name) if not FILLER.has(word)]
        return bool(own) and all(map(self.has, own))


def words(name: str) -> list[str]:
    """Of userId, user_id and USERID alike. Of a nested field, only its own name counts."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"^.*[a-z]\.(?=[A-Za-z])", "", name))
    spaced = re.sub(r"\b(user|customer|visitor|session|device|order|client)(id)\b", r"\1 \2", spaced.lower())
    return re.findall(r"[^\W\d_]+|\d+", spaced)


FILLER = Words("id name key label is in was flag type code no num number hash hashed pseudo the assigned")
ID = Words("id uuid guid uid key hash no nr cookie")
PERSON = Words(
    "unit user uid customer cust visitor buyer account member client player device cookie anonymous distinct "
    "subject participant shopper subscriber person recipient full"
)
CLUSTER = Words("household school store shop city class classroom village team company org cluster market")
SESSION = Words("session")
EXPERIMENT = Words("experiment exp test flag feature")
ARM = Words(
    "variant variation variante arm treatment treat treated trt condition assignment bucket ab abtest"
)
MAYBE_ARM = Words(
    "group grp gruppe version experiment exp test cell cohort segment campaign split con exposed control"
)
CONTROL = Words(
    "control ctrl ctl holdout baseline original placebo old existing current default off psa kontrolle"
)
TREATMENT = Words("treatment treated treat test variant variation exposed experiment exp new on challenger")
TRIGGER = Words("eligible eligibility trigger triggered exposed exposure fired contacted")
TIME = Words("at time timestamp ts date datetime day dt when on")
ENTRY = Words("assign\\w* expos\\w* enrol\\w* bucket\\w* enter\\w* entry allocat\\w*")
NOT_NOW = Words(
    "signup signed birth born dob regist\\w* updated modified last received loaded ingested inserted"
)
EVENT = Words("event action")

CONVERSION = Words("conver\\w* purchased bought subscribed signup paid booked retained retention churn\\w*")
MONEY = Words("revenue amount spend spent sales gmv value profit margin total usd eur price earnings payment")
ACTIVITY = Words(
    "click\\w* ctr success\\w* visits? visited purchases? orders? outcome y passed voted? views? pageviews? "
    "impressions? sessions bookings? opens? opened respon\\w* engage\\w* minutes seconds duration score "
    "complet\\w*"
)
SLOWNESS = Words("latency ms millis milliseconds ttfb lcp load loading delay")
ENJOYMENT = Words("watch\\w* play\\w* spent engage\\w* dwell listen\\w*")
HARM = Words(
    "errors? crash\\w* churn\\w* bounce\\w* refund\\w* cancel\\w* unsubscri\\w* fail\\w* complaints?"
)
AVERAGED = Words("rate ratio score rating ctr pct percent share position rank avg mean nps")
QUANTITY, PRICE = Words("quantity qty"), Words("price")
EARLIER = Words("pre prior previous prev before baseline history historical past last recency tenure")
ATTRIBUTE = Words(
    "age gender sex country region city zip zipcode platform os browser device mobile channel language "
    "locale hour weekday dow day week month year date newbie segment tier plan lat lon latitude longitude "
    "unnamed index"
)
