package handover

import (
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/inline-csi/inline-csi/pkg/internal/control"
	"github.com/inline-csi/inline-csi/pkg/internal/socket"
)

const patience = 5 * time.Second

// Peer is a process that stands by.
type Peer struct {
	control.Member
	conn control.Conn
	// taken gets the peer's answer to Serve, and is closed when the peer is gone.
	taken chan struct{}
	has   Sockets
}

// Seat is the serving process's side: it admits peers and answers commands.
// Only Peers and Dismiss are safe for concurrent use.
type Seat struct {
	*Lock
	self   control.Member
	answer func(control.Message) control.Message
	// Changed gets a signal when a peer comes or goes.
	Changed chan struct{}

	socket   *socket.Socket
	listener net.Listener

	mu     sync.Mutex
	peers  []*Peer
	closed bool
}

// NewSeat takes over the lock. It passes messages other than Join to answer.
func NewSeat(lock *Lock, self control.Member, answer func(control.Message) control.Message) *Seat {
	return &Seat{Lock: lock, self: self, answer: answer, Changed: make(chan struct{}, 1)}
}

// Listen makes the control socket, unless it is in place. This socket is not
// passed on: its death is what tells the peers to try the lock.
func (s *Seat) Listen() error {
	if s.socket.IsIn(s.dir.State()) {
		return nil
	}
	made, err := socket.Listen(s.dir.State(control.SocketName), unix.SOCK_SEQPACKET)
	if err != nil {
		return err
	}
	defer made.Close()
	listener, err := made.Listener()
	if err != nil {
		return err
	}
	s.stopListening()
	s.socket, s.listener = made, listener
	go func() {
		for {
			conn, err := listener.(*net.UnixListener).AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				time.Sleep(100 * time.Millisecond) // out of descriptors, for now
				continue
			}
			go s.greet(control.Conn{UnixConn: conn})
		}
	}()
	return nil
}

func (s *Seat) stopListening() {
	if s.listener != nil {
		s.listener.Close()
	}
}

func (s *Seat) greet(conn control.Conn) {
	defer conn.Close()
	m, err := conn.Receive()
	if m.Discard(); err != nil {
		return
	}
	if m.Kind != control.Join {
		_ = conn.Send(s.answer(m)) // the asker may have gone
		return
	}
	peer := &Peer{Member: m.Member, conn: conn, taken: make(chan struct{}, 1)}
	defer close(peer.taken)
	if !s.update(func() { s.peers = append(s.peers, peer) }) {
		return
	}
	for err == nil && m.Kind != control.Taken {
		m, err = conn.Receive()
		m.Discard()
	}
	if err == nil {
		peer.taken <- struct{}{}
	}
	s.update(func() { s.peers = slices.DeleteFunc(s.peers, func(p *Peer) bool { return p == peer }) })
}

func (s *Seat) update(change func()) (open bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	select {
	case s.Changed <- struct{}{}:
	default:
	}
	return !s.closed
}

// Peers returns the processes that stand by.
func (s *Seat) Peers() []*Peer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.peers)
}

// Share gives the sockets to each peer that lacks them.
func (s *Seat) Share(sockets Sockets) {
	m := control.Message{Kind: control.Sockets, Member: s.self}
	for _, held := range []*socket.Socket{sockets.CSI, sockets.Registration} {
		if held != nil {
			m.Sockets, m.FDs = append(m.Sockets, held), append(m.FDs, held.FD)
		}
	}
	for _, peer := range s.Peers() {
		if peer.has != sockets && peer.conn.Send(m) != nil {
			peer.conn.Close()
		}
		peer.has = sockets
	}
}

// Successor returns the peer that should serve instead of us, if any. Every
// peer is better than a process that is leaving.
func (s *Seat) Successor(leaving bool) *Peer {
	var best *Peer
	for _, peer := range s.Peers() {
		if (leaving || peer.Outranks(s.self)) && (best == nil || peer.Outranks(best.Member)) {
			best = peer
		}
	}
	return best
}

// HandTo passes on the lock; the caller must have stopped acting. If it returns
// false, the peer never acted and never will, and the caller must [Seat.Retake].
func (s *Seat) HandTo(peer *Peer, sockets Sockets) bool {
	s.Share(sockets)
	// Once the read side is shut, an answer has either arrived or cannot be sent.
	giveUp := func() { _ = peer.conn.CloseRead() }
	if peer.conn.Send(control.Message{Kind: control.Serve, FDs: []int{int(s.file.Fd())}}) != nil {
		giveUp()
	}
	defer time.AfterFunc(patience, giveUp).Stop()
	_, taken := <-peer.taken
	return taken
}

// Retake closes the seat, and returns a new one unless another process is quicker.
// The lock that a stopped peer has yet to receive would outlive this process, and
// keep all others out; so it is unlocked, not just closed.
func (s *Seat) Retake() (*Seat, error) {
	s.stopListening()
	_ = unix.Flock(int(s.file.Fd()), unix.LOCK_UN) // fails only for a bad descriptor
	lock, err := TryLock(s.dir)
	if s.Close(); lock == nil {
		return nil, err
	}
	return NewSeat(lock, s.self, s.answer), nil
}

// Dismiss tells a caretaker to go.
func (p *Peer) Dismiss() { _ = p.conn.Send(control.Message{Kind: control.Dismiss}) } // it may be gone already

// Close gives up the seat and the lock.
func (s *Seat) Close() {
	s.stopListening()
	s.Lock.Close()
	s.update(func() { s.closed = true })
	for _, peer := range s.Peers() {
		peer.conn.Close()
	}
}
