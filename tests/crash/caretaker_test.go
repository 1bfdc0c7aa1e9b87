package crash

import (
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
)

func TestTheCaretakerOnlyLetsGo(t *testing.T) {
	n, resident := servedNode(t)
	volumes := append(n.oneOfEach(), resident)
	caretaker := n.leaveToCaretaker()
	for _, v := range volumes {
		v.Secrets["version"] = "never-shown"
		must(t, v.publish())
	}
	expectCode(t, n.volume(memory, "new").call(), codes.FailedPrecondition)
	n.expectOnly(volumes...)

	n.finish(volumes...)
	n.awaitExit(caretaker, 0)
	n.expectNothingLeft()
}

// No unpublish follows a final code, so nothing may be left by then.
func TestTheCaretakerRemovesAHalfMadeVolumeBeforeItRefuses(t *testing.T) {
	t.Parallel()
	forEachKind(t, []kind{memoryOverlay, disk}, func(t *testing.T, k kind) {
		n := startedNode(t)
		resident, v := n.running(memory, "resident"), n.volume(k, "new")
		// A late step leaves the most behind. The first publish fetches, and so has more.
		var trace string
		for range 2 {
			trace = n.killAtStep(1000, v.call)
			n.start()
			must(t, v.unpublish())
		}
		n.killAtStep(strings.Count(trace[:strings.LastIndex(trace, "fsmount")], ",")-1, v.call)
		aside := n.state("aside")
		must(t, os.Rename(v.folder(), aside))
		must(t, sameSet("records", glob(aside+"/*.json"), []string{aside + "/pending.json"}))

		// It comes back after the caretaker's first sweep, which would take it too.
		must(t, os.Mkdir(n.state("volumes", "zzz"), 0o700))
		n.awaitLog(n.spawnCaretaker(), "msg=reclaimed")
		n.await(n.answers)
		must(t, os.Rename(aside, v.folder()))
		expectCode(t, v.call(), codes.FailedPrecondition)
		must(t, sameSet("mounts", n.mounts(), []string{resident.target()}))
		must(t, sameSet("folders", glob(n.state("volumes", "*")), []string{resident.folder()}))
		n.await(func() error { return sameSet("loop devices", n.loops(), nil) })
	})
}

func TestTheCaretakerKeepsAVolumeThatIsNotMounted(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.start()
	volumes := n.oneOfEach()
	n.driver.Kill()
	n.Reboot()
	n.spawnCaretaker()
	n.await(n.answers)
	for _, v := range volumes {
		expectCode(t, v.call(), codes.Unavailable)
	}
	n.start()
	for _, v := range volumes {
		v.rebooted()
		must(t, v.publish())
	}
	n.finish(volumes...)
}

func TestTheCaretakerStaysWhileKubeletOwesAnUnpublish(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	v := n.volume(memory, "never-published")
	expectCode(t, v.call(), codes.Unavailable) // nobody listens yet
	caretaker := n.spawnCaretaker()
	caretaker.AwaitServing(t, n.Dir)
	const pastRetirement = 5*time.Second + aWhile
	time.Sleep(pastRetirement)
	must(t, v.unpublish())
	n.awaitExit(caretaker, 0)
	n.expectNothingLeft()
}
