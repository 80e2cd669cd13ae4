"""Prose for the workloads that need real text. The town is made up."""

HANDBOOK = """\
The harbour office is open from seven in the morning until eight in the evening, every day of the year. \
A boat that arrives outside these hours may tie up at the visitors' pontoon and report on the next morning. \
The fee for one night is eighteen euros for a boat shorter than ten metres, and twenty-six euros for a longer one. \
The fee includes fresh water and the use of the showers, but electricity is metered and is paid on departure.

The speed limit inside the breakwater is three knots. Boats that are leaving have the right of way over boats \
that are entering, except that every boat must keep clear of the island ferry. The ferry leaves the north pier \
on the hour and sounds its horn once before it moves. Anchoring is forbidden in the main channel, because a \
power cable lies on the sea bed between the lighthouse and the fish market.

Fuel is sold at the south quay on weekdays and on Saturday mornings. The engine must be stopped and all \
passengers must go ashore before the tank is opened. Any spill, however small, must be reported to the harbour \
master at once. Waste oil, old batteries and expired flares are collected in the green shed behind the office, \
and household rubbish goes in the bins at the top of each ramp.

The crane lifts boats of up to twelve tonnes, and must be booked two days ahead. A boat may stand in the yard \
for one week without charge, after which the rent is five euros a day. Sanding and painting are allowed only \
on the concrete apron, where the dust can be washed into the filter. Owners who leave a boat afloat through the \
winter must double its mooring lines and give a spare key to the office.

When a storm is expected, the office raises a black cone on the signal mast and sends a message to every berth \
holder. The outer pontoon is then closed, and visitors are moved to the inner basin. In an emergency, call the \
harbour master on channel twelve, or ring the bell beside the lifeboat station. A first aid kit and a \
defibrillator hang in the porch of the sailing club, which is never locked.

Children under twelve must wear a life jacket on the pontoons. Dogs are welcome if they are kept on a lead. \
Swimming and fishing are forbidden inside the harbour, but there is a sandy beach ten minutes to the west. \
Music must stop at eleven at night, and loose halyards must be tied away from the mast."""

QUESTIONS = (
    "When is the harbour office open?",
    "What should a boat do if it arrives at night?",
    "What does one night cost?",
    "What does the fee include?",
    "Who has the right of way?",
    "Why is anchoring forbidden in the main channel?",
    "Where and when is fuel sold?",
    "What must be done before the tank is opened?",
    "Where do old batteries go?",
    "How heavy a boat can the crane lift?",
    "Where is painting allowed?",
    "What must owners do in winter?",
    "What happens when a storm is expected?",
    "Whom do I call in an emergency?",
    "What is the rule for children?",
    "Can I swim in the harbour?",
)

ASK = "{context_str}\n\nAnswer from the text above. {query_str}"

# Requests whose answers have nothing to copy.
OPEN_REQUESTS = (
    "Write a short poem about autumn.",
    "Describe an imaginary city at dawn.",
    "Begin a story about a lost dog.",
    "Why do people enjoy music?",
    "Give me advice for a job interview.",
    "How does a rainbow form?",
    "Suggest something to cook tonight.",
    "What is the point of studying history?",
)

SYSTEM = "You are a patient assistant. Answer plainly, in a few sentences, and say so when you do not know."

# What the user says in each conversation, turn by turn.
CONVERSATIONS = (
    ("I have three days in Lisbon. What should I see?", "Which of those is best in the rain?", "And what can I eat?"),
    ("What is a hash table?", "When is a tree a better choice?", "Sum that up for a beginner."),
    ("My tomato plants have yellow leaves. Why?", "How often should I water them?", "Would a larger pot help?"),
    ("Help me plan my first week of running.", "My knee hurts afterwards. What now?", "How do I keep at it?"),
)
