"""Prose written for these tests."""

PARAGRAPHS = [
    "The ferry had not run since the autumn floods, and the people of the lower town "
    "had grown used to walking the four miles round by the mill. Only the ferryman "
    "still went down to the landing each morning, where he bailed the boat, oiled the "
    "chain, and sat until noon with his back against the post.",
    '"You might as well stay in bed," his sister told him.',
    "He answered that a boat left alone soon forgets its trade. She had kept house "
    "for him for nineteen years and knew better than to argue, so she wrapped some "
    "bread and an onion in a cloth and watched him go down the lane, a little more "
    "stooped than he had been the winter before.",
    "In the second week of March a stranger appeared on the far bank and rang the "
    "bell. She carried a surveyor's tripod over one shoulder, and she rang as people "
    "do who have never been kept waiting. The river was brown and quick that day, "
    "with whole branches turning over in it, and nobody would have blamed him for "
    "pretending to be deaf.",
    "It took most of an hour to bring her across. She spoke only once, near the "
    "middle, to ask how deep the water was and whether the bottom was gravel or clay; "
    "and when he had told her, she wrote it carefully in a small green book. He "
    "understood then that there was going to be a bridge.",
]
STORY = "\n\n".join(PARAGRAPHS)
