package datapath

import (
	"fmt"
	"net/netip"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// handshakeEvents reads the ring in which eBPF reports handshakes. One goroutine at a time may use it.
type handshakeEvents struct {
	ring   *ebpf.Map
	reader *ringbuf.Reader
	record ringbuf.Record
	event  bpf.CEvent
}

func (h *handshakeEvents) open(ring *ebpf.Map) (err error) {
	if h.reader, err = ringbuf.NewReader(ring); err != nil {
		return fmt.Errorf("open the ring of handshakes: %w", err)
	}
	// A deadline in the past makes reads non-blocking. The relay waits for the ring's descriptor in its own epoll loop.
	h.reader.SetDeadline(time.Now())
	h.ring = ring
	return nil
}

func (h *handshakeEvents) close() {
	if h.reader != nil {
		_ = h.reader.Close()
	}
}

// next returns an event that is valid until the next call, or nil.
func (h *handshakeEvents) next() *bpf.CEvent {
	if h.reader.AvailableBytes() == 0 || h.reader.ReadInto(&h.record) != nil {
		return nil
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&h.event)), unsafe.Sizeof(h.event)), h.record.RawSample)
	return &h.event
}

var handshakeKinds = [...]contract.HandshakeKind{
	bpf.CEventKindEVENT_SYN: contract.Opened, bpf.CEventKindEVENT_SYN_ACK: contract.Accepted,
	bpf.CEventKindEVENT_REFUSED: contract.Refused, bpf.CEventKindEVENT_TAKEN: contract.AcceptedInKernel,
	bpf.CEventKindEVENT_RESCUE: contract.Rescued,
}

func (k *kernel) HandshakeEvents() int { return k.events.ring.FD() }

func (k *kernel) NextHandshake(into *contract.Handshake) bool {
	event := k.events.next()
	if event == nil {
		return false
	}
	*into = contract.Handshake{
		Kind: handshakeKinds[event.Kind], Flow: relayFlow(&event.Flow),
		Age:      elapsed(event.Flow.Created, kernelTime()),
		Header:   contract.Header{Size: event.HeaderSize, Bytes: event.Header},
		Client:   announcement(&event.Flow.Sides[clientSide].Peer),
		Endpoint: announcement(&event.Flow.Sides[endpointSide].Peer),
	}
	if into.Kind == contract.Opened && !into.Flow.IsLocalhost() || into.Kind == contract.Rescued {
		into.Waited = time.Duration(max(int32(kernelMilliseconds()-event.Flow.WaitingSince), 0)) * time.Millisecond
	}
	return true
}

func announcement(stream *bpf.CStream) contract.Announcement {
	return contract.Announcement{
		ISN: stream.Isn, Window: stream.Window, MSS: stream.Mss, Scale: stream.Scale,
		Scales:     has(stream, bpf.CStreamFlagSTREAM_SCALES),
		SACK:       has(stream, bpf.CStreamFlagSTREAM_SACK),
		Timestamps: has(stream, bpf.CStreamFlagSTREAM_TIMESTAMPS),
	}
}

func has(stream *bpf.CStream, flag bpf.CStreamFlag) bool {
	return bpf.CStreamFlag(stream.Flags)&flag != 0
}

func bytesOf(header *contract.Header) []byte { return header.Bytes[:header.Size] }

func (k *kernel) Dial(id contract.FlowID, syn *contract.Header, attempt contract.Attempt) (contract.Flow, error) {
	message := aimedAt(attempt.Endpoint)
	message.Call.Milliseconds, message.Call.LastAttempt = uint32(attempt.Timeout.Milliseconds()), attempt.Last
	message.Call.Decision.Target.ProxySize = attempt.ProxySize
	if err := k.on(id, bpf.COperationOP_CONNECT, &message); err != nil {
		return contract.Flow{}, err
	}
	flow := &message.Flow
	if flow.FromNode {
		select {
		case k.nodeMoves <- flow.Target:
		default:
		}
	}
	// If the SYN is lost here, the client's own retransmission takes its place.
	k.logLoss(k.sendSYN(flow, syn))
	return relayFlow(flow), nil
}

func (k *kernel) Hold(id contract.FlowID, duration time.Duration) (contract.Flow, error) {
	var message bpf.CMessage
	message.Call.Milliseconds = uint32(duration.Milliseconds())
	err := k.on(id, bpf.COperationOP_HOLD, &message)
	return relayFlow(&message.Flow), err
}

func (k *kernel) GiveUp(id contract.FlowID, syn *contract.Header) error {
	var message bpf.CMessage
	if err := k.on(id, bpf.COperationOP_GIVE_UP, &message); err != nil {
		return err
	}
	if message.Flow.FromNode {
		return k.resend(&message.Flow, syn, 0)
	}
	return k.sendSYN(&message.Flow, syn)
}

func (k *kernel) ClientConfirmed(id contract.FlowID) (bool, error) {
	var message bpf.CMessage
	if err := k.on(id, bpf.COperationOP_DESCRIBE, &message); err != nil {
		return false, err
	}
	client, endpoint := &message.Flow.Sides[clientSide].Peer, &message.Flow.Sides[endpointSide].Peer
	return has(client, bpf.CStreamFlagSTREAM_ACKS) && client.Acked == endpoint.Isn+1, nil
}

// sendSYN sends a client's SYN to the flow's endpoint. If the client is on the node, the SYN must pass OUTPUT again to
// get its DNAT, so it leaves a raw socket with the endpoint's tag.
func (k *kernel) sendSYN(flow *bpf.CFlow, syn *contract.Header) error {
	if flow.FromNode {
		return k.resend(flow, syn, uint32(bpf.CTagTAG_ENDPOINT)|flow.Target.Number)
	}
	return k.sender.sendFrame(new(routeTo(flow, endpointSide)), bytesOf(syn))
}

// resend sends the SYN of a client on the node through OUTPUT, with its original tuple and its socket's mark.
func (k *kernel) resend(flow *bpf.CFlow, syn *contract.Header, priority uint32) error {
	var route contract.Route
	route.From, route.To = legEnds(flow, originalLeg)
	return k.sender.sendFromNode(&route, bytesOf(syn), priority, flow.SocketMark)
}

func (k *kernel) logLoss(err error) {
	if err != nil {
		k.log.Debug("cannot send on a segment of a handshake", "error", err)
	}
}

func (k *kernel) Splice(id contract.FlowID, synAck *contract.Header) error {
	var message bpf.CMessage
	if err := k.on(id, bpf.COperationOP_SPLICE, &message); err != nil {
		return err
	}
	k.logLoss(k.sender.sendFrame(new(routeTo(&message.Flow, clientSide)), bytesOf(synAck)))
	return nil
}

var diversions = [...]bpf.CReason{
	contract.Undiverted:  bpf.CReasonREASON_NONE,
	contract.RelayFull:   bpf.CReasonREASON_RELAY_CLOSED,
	contract.TooManyHeld: bpf.CReasonREASON_TOO_MANY_HELD,
}

func (k *kernel) SendDirect(id contract.FlowID, held *contract.Header, why contract.Diversion) error {
	const flagsAt = 13
	var message bpf.CMessage
	message.Call.Decision.Reason = uint8(diversions[why])
	if err := k.on(id, bpf.COperationOP_RELEASE, &message); err != nil || held == nil {
		return err
	}
	if held.Bytes[flagsAt]&flagAck == 0 {
		return k.sendSYN(&message.Flow, held)
	}
	return k.sender.sendFrame(new(routeTo(&message.Flow, clientSide)), bytesOf(held))
}

func (k *kernel) Admit(id contract.FlowID, syn *contract.Header, source, endpoint netip.AddrPort) error {
	message := aimedAt(endpoint)
	message.Call.Tuple = toTuple(model.TCP, source, endpoint)
	if err := k.on(id, bpf.COperationOP_SPLICE, &message); err != nil {
		return err
	}
	k.logLoss(k.resend(&message.Flow, syn, 0))
	return nil
}

func (k *kernel) Refuse(id contract.FlowID, syn *contract.Header) error {
	var message bpf.CMessage
	message.Call.Decision.Reason = uint8(bpf.CReasonREASON_RELAY_FAILED)
	if err := k.on(id, bpf.COperationOP_CLOSE, &message); err != nil {
		return err
	}
	return k.resend(&message.Flow, syn, 0)
}

func (k *kernel) Progress(id contract.FlowID) contract.Progress {
	var message bpf.CMessage
	err := k.on(id, bpf.COperationOP_DESCRIBE, &message)
	switch flow := &message.Flow; {
	case err != nil, flow.Ended, bpf.CCarrier(flow.Carrier) != bpf.CCarrierCARRIER_RELAY,
		bpf.CStage(flow.Stage) > bpf.CStageSTAGE_DIALING:
		return contract.Settled
	case !message.Call.UnderWay:
		return contract.Blocked
	case message.Call.AnswersOthers:
		return contract.Lost
	default:
		return contract.Unanswered
	}
}

func (k *kernel) ClientWaits(id contract.FlowID) bool {
	var message bpf.CMessage
	return k.on(id, bpf.COperationOP_DESCRIBE, &message) == nil && message.Call.UnderWay
}

func (k *kernel) RescueOverdue() {
	if err := k.call(bpf.COperationOP_RESCUE, new(bpf.CMessage)); err != nil {
		k.log.Warn("cannot look for direct connections that have had no answer", "error", err)
	}
}
