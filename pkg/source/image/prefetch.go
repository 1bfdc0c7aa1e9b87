package image

import (
	"io"
	"os"
)

// A pull downloads this many layers ahead of the one that it unpacks, and this
// much of each. The disk space is on top of the cache's limit.
const (
	layersAhead   = 3
	prefetchBytes = 64 << 20
)

// prefetch downloads the start of a layer to a file while it waits for its turn.
type prefetch struct {
	source     *blob
	spool      *os.File
	turn, done chan struct{}
	// These are set before done is closed.
	spooled int64
	err     error
}

func startPrefetch(source *blob, dir string) (*prefetch, error) {
	spool, err := os.CreateTemp(dir, "layer")
	if err != nil {
		return nil, err
	}
	// Without a name, its space comes back as soon as it is closed.
	if err := os.Remove(spool.Name()); err != nil {
		spool.Close()
		return nil, err
	}
	p := &prefetch{source: source, spool: spool, turn: make(chan struct{}), done: make(chan struct{})}
	go p.run()
	return p, nil
}

func (p *prefetch) run() {
	defer close(p.done)
	buffer := make([]byte, 64<<10)
	for p.spooled < prefetchBytes && p.err == nil {
		select {
		case <-p.turn:
			return
		default:
		}
		// The blob repeats its error to the next reader.
		n, sourceErr := p.source.Read(buffer)
		_, p.err = p.spool.Write(buffer[:n])
		p.spooled += int64(n)
		if sourceErr != nil {
			return
		}
	}
}

// take ends the prefetch, and returns the whole layer: the file, then the rest
// of the same download.
func (p *prefetch) take() (io.Reader, error) {
	close(p.turn)
	<-p.done
	return io.MultiReader(io.NewSectionReader(p.spool, 0, p.spooled), p.source), p.err
}

// discard frees the file. Unless take was called, end the blob's context first.
func (p *prefetch) discard() {
	p.spool.Close()
	<-p.done
}
