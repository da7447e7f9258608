#include "runtime/data/sample_text.h"

namespace rankscope::runtime {

// The pilcrows put bytes above 127 in every pack, so that each TP rank's share of the vocabulary is
// in use up to TP 4.
std::string_view sample_text() {
  return R"(The river leaves the hills as a thread of cold water that a child could step across. By the¶
time it reaches the first mill it has gathered nine streams, and it is loud enough to be heard from¶
the road.¶

Rain in the hills is a flood in the town two days later.¶

The lock keeper writes the height of the water in a book, once at dawn and once at dusk. Most of the¶
numbers are dull. She keeps them all the same, because nobody knows which page will matter until¶
the day the bank gives way, and then it is too late to go back and measure. The oldest book on her¶
shelf is swollen with damp. Its first line says that the water stood at four feet and that a heron¶
stood in it.¶

A barge is slow, but it never needs to stop for a hill.¶

To pass a lock going down, bring the boat in and close the upper gates behind it. Open the lower¶
paddles a little at a time, and keep the stern clear of the sill. When the water is level on both¶
sides, the gates will move under the weight of one hand. If they do not move, do not push harder.¶
Wait, and look for the leak.¶

Low water today.¶

There are two clocks in the town, one on the church and one on the corn market, and they have never¶
agreed. People who live north of the bridge go by the church. People who live south of it go by the¶
market. The ferryman, who has to meet both, owns no watch at all: he leaves when the bench is full.¶

The miller weighs each sack when it comes in and again when it goes out. What is missing lies on the¶
floor, on the beams and on the miller.¶

One spring the bread began to taste of mud. The town blamed the baker, and the baker blamed the¶
miller, and the miller blamed the farms. A girl who had been sent to complain walked on past the¶
last farm, tasting each stream as she came to it. The eighth was sweet and the ninth was not. Half a¶
mile up it she found a fallen willow, a new channel, and a herd of cows standing in the water. It¶
took three men an afternoon to move the tree. Nobody said sorry to the baker.¶

What does the heron see? Fish, mostly.¶

Eels go down to the sea on dark, wet nights in autumn, and will cross a field to get there. Salmon¶
come the other way. The weir was built without a thought for either, so a ladder of stone pools was¶
added at one side, each a little higher than the last. On a good day in October you can count forty¶
fish in an hour.¶

Tolls: a horse, 2 pence; a cart, 5 pence; sheep, 10 pence a score; walkers go free.¶

The bridge has seven arches, and no two are the same width. The masons began from both banks at¶
once, each gang with its own measuring rod, and found out only in the middle that one rod was a¶
finger longer than the other. A finger is not much. Laid end to end three hundred times, it is the¶
reason why the road has a kink in it.¶

In a hard winter the river freezes from the edges inward. The ducks keep one pool open by swimming¶
round it all night, taking turns, and in the morning the ice is printed with the feet of a fox who¶
walked the same circle and went home hungry.¶

Mend the net before the fish arrive.¶

A map of the lower river is out of date before the ink is dry. Each flood takes sand from the¶
outside of a bend and leaves it on the inside of the next, so the bends grow wider and creep toward¶
the sea, until one night the water cuts across the neck and leaves a curved pond behind. Farmers¶
have gone to bed in one parish and woken in another. The pilots trust no chart. They read the colour¶
of the water, the lean of the reeds, and the places where the gulls are standing instead of¶
swimming; and when they are in doubt they send a boy to the bow with a marked pole, and have him¶
call out every sounding, whether it is news or not.¶

The tide comes up as far as the rope works. Twice a day the river stops, thinks better of it, and¶
runs backward, carrying the same branch past the same window.¶

Boats for hire. Ask at the blue door.¶

Past the last buoy the water is still brown, and for a mile or two you could drink it. Then there is¶
a line of foam, as sharp as the edge of a field, and beyond the line it is green. Far out, the sun¶
lifts a little of it into the air, and the wind is blowing toward the hills.¶
)";
}

}  // namespace rankscope::runtime
