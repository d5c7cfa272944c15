"""Requests that show the examples at work, by what each one shows."""

from runlane.schemas import Job

SIGNED_IN = {"customer_id": 7}

SAMPLES = {
    "A tool call and an answer": Job(agent="support", input="What is the status of order A-102?", context=SIGNED_IN),
    "A large refund waits for staff": Job(
        agent="support", input="Order A-101 arrived broken. Please refund it.", context=SIGNED_IN
    ),
    "Someone else's order is refused, in code": Job(agent="support", input="Refund order B-200.", context=SIGNED_IN),
    "The agent asks, and the user confirms": Job(agent="calendar", input="Invite Alex to the design review."),
    "A workflow classifies, routes and fans out": Job(
        agent="triage", input="How long is the warranty? Also invite Priya to the team lunch.", context=SIGNED_IN
    ),
}
