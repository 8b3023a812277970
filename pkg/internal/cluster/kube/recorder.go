package kube

import (
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"github.com/sluice-proxy/sluice/internal/model"
)

// maxMessage is the length at which the API server's newer Events API stops.
const maxMessage = 1024

// Recorder writes one node's Events in the background. It merges repeats, limits
// their rate, and drops what it cannot queue. A nil Recorder records nothing.
type Recorder struct {
	node     *corev1.ObjectReference
	recorder record.EventRecorder
}

// NewRecorder returns a recorder that writes to sink until ctx is done.
func NewRecorder(ctx context.Context, sink record.EventSink, nodeName string) *Recorder {
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{
		// By default one rate limit covers all of the Node's Events, so a fault that many Services share would crowd
		// out every other Event. Here each reason has its own limit.
		SpamKeyFunc: func(event *corev1.Event) string {
			// NeedPods must not be dropped, since an autoscaler waits for it, and the caller already limits its rate.
			// Each Event has a new name, so this key exempts it.
			if event.InvolvedObject.Kind == "Service" {
				return event.Name
			}
			return event.Reason
		},
	}))
	broadcaster.StartRecordingToSink(sink)
	return &Recorder{
		// `kubectl describe node` also looks for Events that give the name as the UID.
		node:     &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: nodeName, UID: types.UID(nodeName)},
		recorder: broadcaster.NewRecorder(runtime.NewScheme(), corev1.EventSource{Component: "sluice", Host: nodeName}),
	}
}

// Warn records a fault on the Node. The reason is a word in UpperCamelCase.
func (r *Recorder) Warn(reason, message string) { r.record(corev1.EventTypeWarning, reason, message) }

// Note records something on the Node that is no fault.
func (r *Recorder) Note(reason, message string) { r.record(corev1.EventTypeNormal, reason, message) }

// NeedPods records on a Service that connections are waiting for it to have an endpoint.
func (r *Recorder) NeedPods(service model.ServiceName, uid string) {
	if r == nil {
		return
	}
	about := &corev1.ObjectReference{
		APIVersion: "v1", Kind: "Service", Namespace: service.Namespace, Name: service.Name, UID: types.UID(uid),
	}
	r.recorder.Event(about, corev1.EventTypeNormal, "NeedPods",
		"connections are held until the Service has an endpoint that accepts them")
}

func (r *Recorder) record(kind, reason, message string) {
	if r == nil {
		return
	}
	if len(message) > maxMessage {
		message = message[:maxMessage-len("...")] + "..."
	}
	r.recorder.Event(r.node, kind, reason, strings.ToValidUTF8(message, ""))
}
