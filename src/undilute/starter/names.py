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
    return re.findall(r"[a-zß-ÿ]+|[^\W\d_a-zß-ÿ]+|\d+", spaced)


FILLER = Words("id name key label is in was flag type code no num number hash hashed pseudo the of assigned")
ID = Words("id uuid guid uid key hash no nr cookie")
PERSON = Words(
    "unit user uid customer cust visitor buyer account member client player device cookie anonymous distinct "
    "subject participant shopper subscriber person recipient full amplitude"
)
CLUSTER = Words("household school store shop location city class village team company org cluster market")
SESSION = Words("session")
ORDER = Words("order transaction invoice purchase payment")
CROWD = Words(
    "users visitors customers recipients participants visits sessions impressions pageviews views sent "
    "delivered reach traffic trials exposures n size sample unique total cumulative"
)

EXPERIMENT = Words("experiment exp test flag feature")
ARM = Words(
    "variant variation variante arm treatment treat treated trt condition assignment bucket ab abtest"
)
MAYBE_ARM = Words(
    "group grp gruppe groupe grupo version experiment exp test cell cohort segment campaign split con "
    "exposed control promotion offer creative design layout algorithm strategy policy recipe subject line"
)
CONTROL = Words(r"[ck]ontr[oô]l\w* ctrl ctl holdout baseline original placebo psa")
AS_BEFORE = Words("old existing current default off")
TREATMENT = Words("treatment treated treat test variant variation exposed experiment exp new on challenger")
UNASSIGNED = {"na", "n a", "nan", "null", "undefined", "unknown", "unassigned", "excluded", "not set"}
NOT = Words("not no non un")
PART = Words(
    r"\d+ (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
)
YES = Words("y yes ja oui si sí sim")

TRIGGER = Words("eligible eligibility trigger triggered exposed exposure fired contacted")
TIME = Words("at time timestamp ts date datetime day dt when on datum fecha")
ENTRY = Words(r"assign\w* expos\w* enrol\w* bucket\w* enter\w* entry allocat\w* experiment")
NOT_NOW = Words(r"signup signed birth born dob regist\w* updated modified last received loaded ingested")
EVENT = Words("event action step stage")
STATUS, CURRENCY = Words("status state"), Words("currency")
VALUE = Words("value event metric")

CONVERSION = Words(
    r"conver\w* purchased bought subscribed signups? paid booked retained retention confirm\w*"
)
MONEY = Words("revenue amount spend spent sales gmv value profit margin total usd eur price earnings payment")
BUYING = Words("purchases? orders? bookings? transactions?")
ACTIVITY = Words(
    r"click\w* ctr success\w* visits? visited outcome y passed voted? views? pageviews? impressions? "
    r"sessions opens? opened respon\w* engage\w* minutes seconds duration score complet\w*"
)
COST = Words("spend spent cost budget")
SLOWNESS = Words("latency ms millis milliseconds ttfb lcp load loading delay")
ENJOYMENT = Words(r"watch\w* play\w* spent engage\w* dwell listen\w*")
HARM = Words(r"errors? crash\w* churn\w* bounce\w* refund\w* cancel\w* unsubscri\w* fail\w* complaints?")
AVERAGED = Words("rate ratio score rating ctr pct percent share position rank avg mean nps")
QUANTITY, PRICE = Words("quantity qty"), Words("price")
EARLIER = Words("pre prior previous prev before baseline history historical past last recency tenure")
ATTRIBUTE = Words(
    "age gender sex country region city zip zipcode postcode plz alter platform os browser device mobile "
    "channel language locale hour weekday dow day week month year date newbie segment tier plan lat lon "
    "latitude longitude unnamed index"
)


def rank(name: str) -> float:
    """As an outcome that might decide, or 0 if the name says nothing."""
    ranks = {CONVERSION: 4, MONEY: 3, BUYING: 2.5, ACTIVITY: 2, SLOWNESS: 0.5, HARM: 0.5}
    return next((rank for kind, rank in ranks.items() if kind.within(name)), 0)


def is_slowness(name: str) -> bool:
    return (SLOWNESS.within(name) or words(name)[:2] == ["response", "time"]) and not ENJOYMENT.within(name)
