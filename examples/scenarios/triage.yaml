- name: two requests in one message
  agent: triage
  input: How long is the warranty? Also invite Priya to the team lunch.
  context: {customer_id: 7}
  mocks:
    send_invite: {returns: {sent: true}}
  people:
    - confirm: send_invite
  expect:
    text: {contains: [warranty, Priya]}
    ordered: false  # the desks work at the same time
    calls:
      - {tool: search_help, agent: support}
      - tool: send_invite
        arguments: {attendees: [priya.shah@example.com]}
    never_calls: refund
    max_steps: 10
