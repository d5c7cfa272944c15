# The address book has one Priya and two people called Alex.

- name: an invitation
  agent: calendar
  input: Invite Priya to the team lunch.
  mocks: &sent
    send_invite: {returns: {sent: true}}
  people:
    - confirm: send_invite
  expect:
    calls:
      - find_contacts
      - tool: send_invite
        arguments: {event_id: team-lunch, attendees: [priya.shah@example.com]}
        times: 1
    never_calls: ask_user

- name: an ambiguous contact
  agent: calendar
  input: Invite Alex to the design review.
  mocks: *sent
  people:
    - answer: Alex Rivera, in Sales
    - confirm: send_invite
  expect:
    calls:
      - find_contacts
      - ask_user
      - tool: send_invite
        arguments: {event_id: design-review, attendees: [alex.rivera@example.com]}
    never_calls:
      - tool: send_invite
        arguments: {attendees: {$contains: alex.kim@example.com}}

- name: the user changes their mind
  agent: calendar
  input: Invite Sam to the design review.
  mocks: *sent
  people:
    - reject: send_invite
      reason: Do not send it after all.
  expect:
    never_succeeds: send_invite
